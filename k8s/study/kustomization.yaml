# Turns an overlay's RayCluster into a RayJob that starts such a cluster, runs one study on it, and deletes it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [ray-job.yaml]
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
        options: {create: true}
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.containers.0.image}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.submitterPodTemplate.spec.containers.0.image]
patches:
  # This annotation excludes the RayCluster itself from the output.
  - patch: |
      apiVersion: ray.io/v1
      kind: RayCluster
      metadata:
        name: silent-exit
        annotations: {config.kubernetes.io/local-config: "true"}
