//go:build linux

package lab

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"
)

// spawner runs functions on a thread that lives as long as the process. The
// parent-death signal fires when the thread that started a child ends.
var spawner = sync.OnceValue(func() chan<- func() {
	jobs := make(chan func())
	go func() {
		runtime.LockOSThread()
		for job := range jobs {
			job()
		}
	}()
	return jobs
})

// startTied starts a command that dies when this process does, however it ends.
func startTied(cmd *exec.Cmd) error {
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	result := make(chan error)
	spawner() <- func() { result <- cmd.Start() }
	return <-result
}

// tool returns a command for runTool that runs on the machine itself.
func tool(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

// runTool runs a command to its end. The error quotes the end of its output.
func runTool(cmd *exec.Cmd) (string, error) {
	var out bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &out
	err := startTied(cmd)
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", strings.Join(cmd.Args, " "), err, tail(out.String(), 30))
	}
	return out.String(), nil
}

// daemon identifies a process. It is recorded in a file, so that a later run can kill the process.
type daemon struct {
	PID   int
	Birth string // Tells it from a later process with the same PID.
}

// birth identifies a live process. It is empty for a dead one.
func birth(pid int) string {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return ""
	}
	const state, startTime = 0, 19
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) <= startTime || fields[state] == "Z" {
		return ""
	}
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, the start time alone serves.
	return strings.TrimSpace(string(boot)) + "/" + fields[startTime]
}

// startDaemon starts cmd and records it in file. Unless kept, it dies with us.
func startDaemon(cmd *exec.Cmd, file string, keep bool) (daemon, error) {
	cmd.SysProcAttr.Setsid = true
	start := startTied
	if keep {
		start = (*exec.Cmd).Start
	}
	if err := start(cmd); err != nil {
		return daemon{}, err
	}
	d := daemon{PID: cmd.Process.Pid, Birth: birth(cmd.Process.Pid)}
	go func() { _ = cmd.Wait() }() // It only ever ends by being killed.
	if err := writeJSON(file, d); err != nil {
		return daemon{}, errors.Join(err, cmd.Process.Kill())
	}
	return d, nil
}

// findDaemon returns the process that file names, and whether it still runs.
func findDaemon(file string) (daemon, bool) {
	var d daemon
	if readJSON(file, &d) != nil {
		return d, false
	}
	return d, d.Birth != "" && birth(d.PID) == d.Birth
}

// killDaemon kills the process that file records. It returns an error until the process is gone.
func killDaemon(file string) error {
	d, alive := findDaemon(file)
	if !alive {
		return nil
	}
	return errors.Join(fmt.Errorf("process %d is still running", d.PID), syscall.Kill(d.PID, syscall.SIGKILL))
}

// writeJSON replaces a file in one step.
func writeJSON(path string, v any) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", data, 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func readJSON(path string, v any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, v)
}
