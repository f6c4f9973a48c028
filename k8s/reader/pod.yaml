# A pod to `kubectl cp` results from after a study's cluster is deleted. It exits after an hour.
apiVersion: v1
kind: Pod
metadata:
  name: reader
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: reader
      image: busybox:1.37
      command: [sleep, "3600"]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      resources:
        limits: {cpu: 500m, memory: 128Mi}
      volumeMounts:
        - {name: shared, mountPath: /shared, readOnly: true}
  volumes:
    - name: shared
      persistentVolumeClaim: {claimName: shared}
