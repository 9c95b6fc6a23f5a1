apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: demo-operator
labels:
  - pairs:
      app.kubernetes.io/name: demo-operator
    includeSelectors: true
resources:
  - namespace.yaml
  - rbac.yaml
  - deployment.yaml
  - pdb.yaml
  - metrics.yaml
