# The base with all the optional parts. Copy this to make an overlay of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: demo-operator
resources:
  - ../base
components:
  - ../components/flowschema
  - ../components/events
  - ../components/alerts
  - ../components/dashboard
# kube-prometheus-stack reads only the ServiceMonitors and rules that have the name of its
# Helm release in this label.
# labels:
#   - pairs:
#       release: kube-prometheus-stack
images:
  - name: demo-operator
    newTag: dev
