package config

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// didYouMean returns a hint that names the key nearest to a misspelt name, or "" if none is near.
func didYouMean[V any](name string, known map[string]V) string {
	const longestName = 64
	if len(name) > longestName {
		return ""
	}
	best, limit := "", min(len(name)/3, 3)+1
	for _, candidate := range slices.Sorted(maps.Keys(known)) {
		if d := editDistance(strings.ToLower(name), strings.ToLower(candidate)); d < limit {
			best, limit = candidate, d
		}
	}
	if best == "" {
		return ""
	}
	return fmt.Sprintf("; did you mean %s?", best)
}

// editDistance is the Levenshtein distance.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

// belongsElsewhere returns a hint for a field that exists, but at another place in the configuration.
func belongsElsewhere(name string, known map[string]reflect.Type) string {
	if name == "timeoutForControlPlane" {
		return "; in v1beta4 it is timeouts.controlPlaneComponentHealthCheck, in the InitConfiguration"
	}
	var parents []string
	for _, sibling := range slices.Sorted(maps.Keys(known)) {
		if t := known[sibling]; t.Kind() == reflect.Struct && jsonFields(t)[name] != nil {
			parents = append(parents, sibling)
		}
	}
	if len(parents) == 0 {
		return ""
	}
	return "; it belongs under " + strings.Join(parents, " or ")
}
