package v1beta4

import (
	"embed"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/internal/comments"
)

//go:embed cluster.go commands.go upgrade.go
var sources embed.FS

// Descriptions returns the comments of this package's types and fields, under names such as Networking and
// Networking.PodSubnet. Both the JSON Schema and the configuration reference are generated from them.
func Descriptions() map[string]string { return comments.Of(sources) }
