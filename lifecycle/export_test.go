package lifecycle

// SetTerminationLog redirects the cause of a failure.
func SetTerminationLog(path string) { terminationLog = path }
