apiVersion: v1
kind: Service
metadata:
  name: demo-operator
spec:
  clusterIP: None
  # A replica that is starting or draining is the one most worth scraping.
  publishNotReadyAddresses: true
  ports:
    - name: metrics
      port: 8443
      targetPort: metrics
---
# Bind this to the ServiceAccount of whatever scrapes the metrics.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: demo-operator-metrics-reader
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
---
# Bind this to whoever is on call. The page shows error messages and the keys of work items.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: demo-operator-debug-reader
rules:
  - nonResourceURLs: [/debug/lifecycle]
    verbs: [get]
