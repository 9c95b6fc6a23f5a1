# Outside kube-system, Lease requests queue in workload-low with the traffic of
# every other ServiceAccount, and a busy cluster can cost a leader its lease.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: demo-operator-leader-election
spec:
  priorityLevelConfiguration:
    name: leader-election
  # After the cluster's own elections (100 and 200), before service-accounts (9000).
  matchingPrecedence: 1000
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: demo-operator
            namespace: demo-operator
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: ["*"]
          verbs: [get, watch, create, update]
