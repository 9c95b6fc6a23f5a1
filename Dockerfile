# docker build --build-arg VERSION=$(git describe --always) -t demo-operator:dev .
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH VERSION=dev
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    go build -trimpath -ldflags "-X main.version=$VERSION" -o /demo-operator ./cmd/demo-operator

# The operator talks only to the API server, whose CA the kubelet mounts.
FROM scratch
COPY --from=build /demo-operator /src/LICENSE /
# A number, since the kubelet cannot check a name against runAsNonRoot.
USER 65532:65532
# Without a shell in between, TERM reaches the operator itself.
ENTRYPOINT ["/demo-operator"]
