// Command apicheck fails if the packages under app have lost any of the released Go API. See docs/reference/compatibility.md.
//
// It is a module of its own, so that users of the library do not inherit its dependencies.
package main

import (
	"flag"
	"fmt"
	"os"
	"strings"
)

func main() {
	root := flag.String("root", "../..", "The directory of the module to check")
	baseline := flag.String("baseline", "released.txt", "The file that holds the released API")
	write := flag.Bool("write", false, "Store the module's API as the baseline; only for a release")
	flag.Parse()
	if err := run(*root, *baseline, *write); err != nil {
		fmt.Fprintln(os.Stderr, "apicheck:", err)
		os.Exit(1)
	}
}

func run(root, baseline string, write bool) error {
	m, err := loadModule(root)
	if err != nil {
		return err
	}
	current, err := m.outline()
	if err != nil {
		return err
	}
	if write {
		return os.WriteFile(baseline, []byte(current), 0o644)
	}
	released, err := os.ReadFile(baseline)
	if err != nil {
		return fmt.Errorf("read the released API: %w", err)
	}
	broken, err := m.compare(string(released), current)
	if len(broken) > 0 {
		return fmt.Errorf("these changes break programs that use the released API:\n  %s\n"+
			"Keep each name as a deprecated alias or wrapper; see docs/reference/compatibility.md", strings.Join(broken, "\n  "))
	}
	return err
}
