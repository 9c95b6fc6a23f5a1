// Package leaderroute makes a Service reach only the leader, for operators that serve
// something that only the leader has. Standbys stay ready, so rollouts are not blocked.
//
//	err := leaderroute.Add(op, "artifacts") // under controller-runtime, pass mgr.Operator()
//
// The leader puts a label on its own Pod, and the Service selects it:
//
//	selector:
//	  app.kubernetes.io/name: my-operator
//	  route.stepdown/artifacts: leader
//
// The route opens after leader init, and closes before the Lease is released. A leader that
// crashes leaves its label behind, so each new leader removes the label from every Pod
// before it begins to work. In between, a client's connection is refused, or reaches the old
// leader. Connections that are already open stay where they are. The leader checks the labels
// and the Service every ten seconds.
//
// The Pod needs POD_NAME from the downward API, the rights to list and patch Pods in
// its namespace, and the right to get the Service. A route that cannot be written does not
// stop the operator's work. It is retried, logged once, and shown by the metric
// stepdown_route_problems.
package leaderroute
