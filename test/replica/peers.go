package replica

// The programs that do the mirror job without stepdown. They poll the Lease, and
// so neither watch it nor log "Waiting for the lock".
const (
	ClientGo     Program = "test/bench/clientgo"
	StockManager Program = "test/bench/stockmanager"
)
