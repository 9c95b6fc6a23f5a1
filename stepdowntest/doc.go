// Package stepdowntest lets you unit-test how your operator's loops start and stop.
// It needs no cluster, and a two-minute timeout passes in no time.
//
// Call [Run] from an ordinary test. It gives you a [Replica], which is the real
// [lifecycle.Runner] with an election that the test controls. Register your loops on it
// as you do in main. Then make it win the Lease, lose the Lease, or receive TERM:
//
//	func TestSyncStopsOnTERM(t *testing.T) {
//		stepdowntest.Run(t, lifecycle.Options{}, func(t *testing.T, r *stepdowntest.Replica) {
//			r.Lead("sync", syncLoop)
//			r.Win()
//			time.Sleep(time.Hour) // the loop works for an hour of fake time
//			r.Terminate()
//		})
//	}
//
// The test fails, and names the goroutine, if a loop:
//
//   - hangs: it has not returned when the shutdown timeout ends, or five seconds after
//     the Lease is lost;
//   - leaks: a goroutine that it started is still running after it has been stopped;
//   - returns an error, returns without being asked to, or panics. If the test expects
//     that, it calls [Replica.Err].
//
// It also fails if a group's setup function is still failing when the test stops the
// replica.
//
// To test the same registrations as main makes, put them in a function that takes a
// *lifecycle.Runner. Pass it op.Runner in main, and r.Runner in the test.
//
// # The fake clock
//
// The test runs in a [testing/synctest] bubble. Its clock moves only while every
// goroutine is waiting for a timer, or for a channel or context that was made inside the
// test. So make your clients, queues and channels inside the function that you pass to
// Run, and use fakes instead of the network. client-go's fake clientset works, and so do
// the caches of package informers that are made from it. Use [time.Sleep] to let time
// pass, and [testing/synctest.Wait] to let the loops react to a change.
//
// # Side effects
//
// [lifecycle.Do], [lifecycle.Command] and the Replica's GuardHTTP follow the test's
// election: they are refused on a standby, Terminate waits for them, and Lose cancels them.
// [Replica.Released] says whether they finished in time. Do and Command need a context that
// comes from one of the replica's loops. A command is a real process, so the fake clock
// stands still until it has exited.
//
// # What it does not test
//
// There is no guard for Kubernetes, so a fake client accepts writes without the Lease, and there is no
// other replica for a cache to catch up with. The stepdown-drill command tests both, on
// a whole operator and a real API server.
package stepdowntest
