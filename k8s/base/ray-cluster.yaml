apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: silent-exit
spec:
  rayVersion: 2.61.0 # as in the Dockerfile
  authOptions:
    mode: token # the operator creates a Secret with the cluster's name, and passes the token to every pod
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      # The driver, the coordinator and Tune's trials run here and reserve no CPU. These zeros keep workers and ranks off it.
      num-cpus: "0"
      num-gpus: "0"
      object-store-memory: "1000000000"
    template:
      spec:
        automountServiceAccountToken: false
        securityContext: &non-root
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: silent-exit
            securityContext: &unprivileged
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            env: &env
              - name: HF_HOME # a model is downloaded once, for all pods
                value: /shared/huggingface
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: hugging-face, key: token, optional: true}
            envFrom: &s3-credentials
              - secretRef: {name: s3, optional: true}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts: &mounts
              - {name: shared, mountPath: /shared}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          # Ray's object store, NCCL and vLLM use /dev/shm, which counts toward the memory limit.
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 2Gi}
          - &storage
            name: shared
            persistentVolumeClaim: {claimName: shared}
  workerGroupSpecs:
    - groupName: pool
      replicas: 2
      rayStartParams:
        object-store-memory: "2000000000"
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *non-root
          containers:
            - name: ray
              image: silent-exit
              securityContext: *unprivileged
              env: *env
              envFrom: *s3-credentials
              resources:
                limits: {cpu: "8", memory: 16Gi}
              volumeMounts: *mounts
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 4Gi}
            - *storage
