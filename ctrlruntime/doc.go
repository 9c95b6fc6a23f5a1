// Package ctrlruntime runs a controller-runtime operator under stepdown.
//
// [NewManager] takes the place of ctrl.NewManager. Controllers, webhooks, health
// checks, indexers and event recorders are set up as before, while stepdown holds
// the Lease and decides the order in which things start and stop:
//
//   - Servers and webhooks start first and stop last, on every replica.
//   - A standby fills the informers that its controllers will use. After a win they
//     catch up with the API server, and only then do the controllers start.
//   - A kind that is missing or forbidden holds up only the controllers that use it.
//   - A leader keeps the Lease until its controllers and other runnables have
//     returned, and then releases it.
//   - The manager's clients and config can write only while this process leads.
//     [Manager.Unguarded] is for code that must write on every replica.
//   - Controllers in a group start and stop while the manager runs, and can rejoin the
//     election after a loss: see [Manager.Group].
package ctrlruntime
