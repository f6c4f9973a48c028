- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits
  value: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
# The object store must hold three versions of a 1B model's full weights.
- op: replace
  path: /spec/workerGroupSpecs/0/rayStartParams/object-store-memory
  value: "10000000000"
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/volumes/0/emptyDir/sizeLimit
  value: 16Gi
# With an NVIDIA base image, the head would otherwise see every GPU of the node that it is scheduled on.
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/env/-
  value: {name: NVIDIA_VISIBLE_DEVICES, value: void}
