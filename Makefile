# docs/reference/testing.md describes these targets.

RELEASE := github.com/kubeinit/kubeinit/app/util/release
VERSION ?= $(shell git describe --tags --match 'v*' --dirty 2>/dev/null)
COMMIT ?= $(shell git rev-parse --verify --quiet HEAD 2>/dev/null)
LDFLAGS = $(if $(VERSION),-X $(RELEASE).version=$(VERSION)) $(if $(COMMIT),-X $(RELEASE).commit=$(COMMIT))

PLATFORMS := linux/arm64 darwin/arm64 windows/amd64
DIST ?= dist
ARCHES ?= amd64 arm64
TIMEOUT ?= 45m
# The value is read by the shell, so that a regular expression needs no escaping.
override RUN := $(value RUN)
export RUN

# One setting for all builds lets them share Go's cache. Only the race detector needs cgo.
export CGO_ENABLED := 0

.NOTPARALLEL:
.PHONY: build dist cross lint test test-api test-unit test-cluster test-arm64 test-full bench lab demo demo-down

build:
	go build -ldflags '$(strip $(LDFLAGS))' -o bin/kubeinit ./cmd/kubeinit

dist: VERSION := $(or $(VERSION),v0.0.0-dev)
dist:
	VERSION=$(VERSION) LDFLAGS='$(strip $(LDFLAGS))' hack/dist '$(DIST)' $(ARCHES)

cross:
	@set -e; for platform in $(PLATFORMS); do \
		echo "building for $$platform"; \
		GOOS=$${platform%/*} GOARCH=$${platform#*/} go build ./...; \
	done

lint:
	hack/lint

test: test-api test-unit test-cluster

test-api:
	go -C hack/apicheck test .
	go -C hack/apicheck run .

test-unit:
	@hack/ensure-packages race
	CGO_ENABLED=1 GOGC=400 go test -race -short -timeout $(TIMEOUT) $$(go list ./... | grep -v -e /test/e2e -e '/app/cmd$$')
	@# The race detector makes the simulations ten times slower, so only test-full has it on more than those of concurrent phases.
	CGO_ENABLED=1 GOGC=400 go test -race -short -timeout $(TIMEOUT) $(if $(KUBEINIT_TEST_FULL),,-run 'Concurrent|TestTheControlPlaneStartsBefore') ./app/cmd
	GOGC=400 go test -timeout $(TIMEOUT) ./app/cmd

test-cluster:
ifeq ($(shell go env GOOS),linux)
	@hack/ensure-packages lab $(if $(KUBEINIT_TEST_FULL),guest race)
	go test -v -count=1 -timeout $(TIMEOUT) -run "$$RUN" ./test/e2e
else
	@echo 'CLUSTER TESTS SKIPPED: they need Linux'; test -z "$$CI"
endif

test-arm64:
ifeq ($(shell go env GOOS)/$(shell go env GOARCH),linux/amd64)
	@hack/ensure-packages arm64
	KUBEINIT_TEST_FULL= GOARCH=arm64 GOGC=400 go test -exec '$(CURDIR)/hack/on-arm64' -short -timeout $(TIMEOUT) $$(go list ./... | grep -v /test/e2e)
else
	@echo 'EMULATED ARM64 TESTS SKIPPED: they need Linux on amd64'
endif

test-full: export KUBEINIT_TEST_FULL := 1
test-full: TIMEOUT := 4h
test-full: test test-arm64

bench:
	@hack/ensure-packages lab
	go build -o bin/bench ./hack/bench
	bin/bench $(BENCH)

lab:
	@hack/ensure-packages lab
	go build -o bin/lab ./hack/lab

demo: lab
	bin/lab demo

demo-down:
	go run ./hack/lab --set demo down
