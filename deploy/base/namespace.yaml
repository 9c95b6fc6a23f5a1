# Whoever can write a ConfigMap here can have it copied into any namespace.
apiVersion: v1
kind: Namespace
metadata:
  name: demo-operator
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
