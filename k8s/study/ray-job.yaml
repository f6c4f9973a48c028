apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: study # at most 47 characters
spec:
  # Each retry gets a new cluster, where the same command resumes from --out.
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      # `ray job stop` would otherwise kill the driver 3 s after SIGTERM, before its step is committed.
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  # The operator's own submitter pod would not be admitted to a restricted namespace.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: silent-exit
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: 500m, memory: 1Gi}
