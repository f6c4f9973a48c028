# Applied once, separately from the overlays, so that deleting a study or a cluster never deletes the results.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: silent-exit
resources: [namespace.yaml, storage.yaml, network-policy.yaml]
