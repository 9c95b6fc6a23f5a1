# The base with all the optional parts. Copy this to make an overlay of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: demo-operator
resources:
  - ../base
components:
  - ../components/flowschema
  - ../components/alerts
  - ../components/dashboard
images:
  - name: demo-operator
    newTag: dev
