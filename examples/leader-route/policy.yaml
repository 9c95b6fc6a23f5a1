# The right to patch a Pod includes changing its image. This optional policy lets the
# ServiceAccount leader-route change nothing but the route's label, in the Pods of its own
# namespace. It needs Kubernetes 1.30, and a cluster administrator to install it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: leader-route
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
  matchConditions:
    - name: the-operator
      expression: request.userInfo.username == 'system:serviceaccount:' + request.namespace + ':leader-route'
  variables:
    - name: before
      expression: oldObject.metadata.?labels.orValue({})
    - name: after
      expression: object.metadata.?labels.orValue({})
  validations:
    - message: the operator may change only the label route.stepdown/reports
      expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        dyn(object).metadata.?ownerReferences == dyn(oldObject).metadata.?ownerReferences &&
        variables.before.all(k, k == 'route.stepdown/reports' || variables.after[?k] == variables.before[?k]) &&
        variables.after.all(k, k == 'route.stepdown/reports' || k in variables.before)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: leader-route
spec:
  policyName: leader-route
  validationActions: [Deny]
