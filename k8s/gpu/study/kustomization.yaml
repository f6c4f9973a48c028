apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: silent-exit
resources: [../cluster]
components: [../../study]
patches:
  # Without --base the study would select its preset by the hardware of the head, which has no GPU.
  - target: {kind: RayJob}
    patch: |
      - op: add
        path: /spec/entrypoint
        value: silent-exit study gates --base gpu --out /shared/studies/gates-gpu --pool.placement apart --pool.device cuda
