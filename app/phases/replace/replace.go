// Package replace holds aliases for changing a running component, which are kept for compatibility.
//
// Deprecated: the names keep working, and the package gains nothing. Run `kubeinit apply -o json` instead.
package replace

import "github.com/kubeinit/kubeinit/app/internal/staticpod"

// Replacer changes the components of one node.
//
// Deprecated: run `kubeinit apply -o json` instead.
type Replacer = staticpod.Replacer

// Change writes a component's files.
//
// Deprecated: run `kubeinit apply -o json` instead.
type Change = staticpod.Change
