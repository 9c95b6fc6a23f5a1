apiVersion: v1
kind: ServiceAccount
metadata:
  name: demo-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: demo-operator
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [demo-operator]
    verbs: [get, watch, update]
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # For --leader-elect-watch-holder-pod. A Deployment's Pods have random names, so
  # this covers every Pod in the namespace.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: demo-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: demo-operator
subjects:
  - kind: ServiceAccount
    name: demo-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: demo-operator
rules:
  # The mirror job, and the status. Put your own operator's rules here.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, delete]
  # For --metrics-secure.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # For --leader-elect-profile=auto on OpenShift. With this it never lists nodes.
  - apiGroups: [config.openshift.io]
    resources: [infrastructures]
    resourceNames: [cluster]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: demo-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: demo-operator
subjects:
  - kind: ServiceAccount
    name: demo-operator
