# The driver writes the records and the learner's ranks write the checkpoints, so every Ray pod mounts this.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shared
spec:
  # Add a storageClassName if the default class does not support ReadWriteMany. Block storage does not.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
