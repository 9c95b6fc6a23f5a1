version: "2"
run:
  timeout: 30m
  build-tags: [soak, e2e]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - exhaustive
    - gocritic
    - intrange
    - loggercheck
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - depguard
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      rules:
        lifecycle-stays-small:
          files: ["**/lifecycle/*.go", "!$test"]
          deny:
            - pkg: k8s.io/client-go
              desc: lifecycle declares interfaces that the other packages satisfy
            - pkg: github.com/prometheus
              desc: lifecycle offers Status, and metricsserver exports it
        the-judges-decide-for-themselves:
          files: ["**/internal/drill/**", "**/test/harness/*.go"]
          deny:
            - pkg: github.com/stepdown/stepdown/internal/apirequest
              desc: a write that the guard misjudges would then pass the checker and the drill too
        one-adapter:
          files: ["$all", "!**/ctrlruntime/*.go", "!**/examples/controller-runtime/*.go", "!**/sideeffects/adapter/*.go", "!**/test/**"]
          deny:
            - pkg: sigs.k8s.io/controller-runtime
              desc: it registers flags and metrics at import, so only the adapter may import it
  exclusions:
    presets: [std-error-handling]
    rules:
      # The interface documents the methods of its empty implementation.
      - linters: [revive]
        source: '^func \(NoRunner\)'
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/stepdown/stepdown]
