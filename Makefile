# docs/testing.md describes these targets.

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
.PHONY: build dist cross lint test test-api test-unit test-cluster test-full bench lab demo demo-down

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
	CGO_ENABLED=1 GOGC=400 go test -race -short -timeout $(TIMEOUT) $$(go list ./... | grep -v /test/e2e)
	@# -short has left out the tests that make hundreds of serial runs, which the race detector would only slow.
	GOGC=400 go test -timeout $(TIMEOUT) ./app/cmd

test-cluster:
ifeq ($(shell go env GOOS),linux)
	@hack/ensure-packages lab
	go test -v -count=1 -timeout $(TIMEOUT) -run "$$RUN" ./test/e2e
else
	@echo 'CLUSTER TESTS SKIPPED: they need Linux'; test -z "$$CI"
endif

test-full: export KUBEINIT_TEST_FULL := 1
test-full: TIMEOUT := 4h
test-full: test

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
