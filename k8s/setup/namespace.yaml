apiVersion: v1
kind: Namespace
metadata:
  name: silent-exit
  labels:
    pod-security.kubernetes.io/enforce: restricted
