# What a chart renders: objects in a namespace that it does not create, of kinds that it does
# not define, and with webhooks that only its own Pod serves.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: gadgets}
webhooks:
  - name: gadgets.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {service: {namespace: gadget-system, name: webhook}}
    rules: [{apiGroups: ["*"], apiVersions: ["*"], operations: ["*"], resources: ["*"]}]
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: serving, namespace: gadget-system}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: manager, namespace: gadget-system}
spec:
  selector: {matchLabels: {app: manager}}
  template:
    metadata: {labels: {app: manager}}
    spec:
      containers:
        - name: manager
          image: manager
          env: [{name: LEVEL, value: info}, {name: LEVEL, value: debug}]
---
apiVersion: example.com/v2
kind: Gadget
metadata: {name: sample, namespace: gadget-system}
spec:
  nodeSelector:
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gadgets.example.com}
spec:
  group: example.com
  names: {kind: Gadget, plural: gadgets}
  scope: Namespaced
  conversion:
    strategy: Webhook
    webhook:
      conversionReviewVersions: [v1]
      clientConfig: {service: {namespace: gadget-system, name: webhook}}
  versions:
    - {name: v1, served: true, storage: true, schema: &schema {openAPIV3Schema: {type: object, properties: {spec: {type: object, properties: {nodeSelector: {type: object}}}}}}}
    - {name: v2, served: true, storage: false, schema: *schema}
