# Prometheus scrapes as this ServiceAccount, so its own token never leaves it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: demo-operator-scraper
automountServiceAccountToken: false
---
# Kubernetes fills in the token, which is valid until this Secret is deleted. Its
# one added right is to get /metrics, which the API server's own /metrics accepts too.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: demo-operator-scraper
  annotations:
    kubernetes.io/service-account.name: demo-operator-scraper
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: demo-operator-scraper
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: demo-operator-metrics-reader
subjects:
  - kind: ServiceAccount
    name: demo-operator-scraper
