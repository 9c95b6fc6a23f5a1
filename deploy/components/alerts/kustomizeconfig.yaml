# Lets an overlay's name prefix or suffix reach the references to the scraper's token.
nameReference:
  - kind: Secret
    fieldSpecs:
      - kind: ServiceMonitor
        path: spec/endpoints/authorization/credentials/name
  - kind: ServiceAccount
    fieldSpecs:
      - kind: Secret
        path: metadata/annotations/kubernetes.io\/service-account.name
