# Lets an overlay's namespace reach the FlowSchema's subject.
namespace:
  - kind: FlowSchema
    path: spec/rules/subjects/serviceAccount/namespace
