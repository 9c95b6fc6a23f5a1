package lifecycle

// SetDefaultTerminationLog redirects what Exit writes.
func SetDefaultTerminationLog(path string) { defaultTerminationLog = path }
