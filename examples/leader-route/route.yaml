# Add these to the operator's own manifests, for which deploy/base is a model. Its container
# needs POD_NAME from the downward API.
apiVersion: v1
kind: Service
metadata:
  name: reports
spec:
  selector:
    app.kubernetes.io/name: leader-route
    # The leader sets this label. Keep it out of the Deployment's template.
    route.stepdown/reports: leader
  ports:
    - name: http
      port: 80
      targetPort: 9090
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: leader-route-reports
rules:
  # A Deployment's Pods have random names, so this covers every Pod in the namespace.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch]
  # The leader checks that the Service exists and selects it.
  - apiGroups: [""]
    resources: [services]
    resourceNames: [reports]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leader-route-reports
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: leader-route-reports
subjects:
  - kind: ServiceAccount
    name: leader-route
