package cluster

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	output "github.com/kubeinit/kubeinit/app/apis/kubeinit/output/v1"
	"github.com/kubeinit/kubeinit/app/internal/cluster"
	"github.com/kubeinit/kubeinit/app/internal/failure"
	"github.com/kubeinit/kubeinit/app/internal/journal"
	"github.com/kubeinit/kubeinit/app/internal/node"
	backupops "github.com/kubeinit/kubeinit/app/internal/ops/backup"
	tokenops "github.com/kubeinit/kubeinit/app/internal/ops/token"
	"github.com/kubeinit/kubeinit/app/internal/plan"
	"github.com/kubeinit/kubeinit/app/internal/remote"
	"github.com/kubeinit/kubeinit/app/phases/backup"
	"github.com/kubeinit/kubeinit/app/phases/etcd"
	"github.com/kubeinit/kubeinit/app/phases/nodestate"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
	"github.com/kubeinit/kubeinit/app/util/token/clusterinfo"
)

const transferPath = remote.TransferDir + "/backup"

// withTransfer calls work with an empty TransferDir on a host, and leaves no archive there.
func (s *session) withTransfer(ctx context.Context, h *cluster.Host, work func() error) error {
	if err := s.peers[h].Remove(ctx, remote.TransferDir); err != nil {
		return err
	}
	err := work()
	if left := s.peers[h].Remove(context.WithoutCancel(ctx), remote.TransferDir); left != nil {
		event.Warn(ctx, "%s on %s may hold the cluster's keys; delete it: %s", remote.TransferDir, h.Name(), failure.FirstLine(left))
	}
	return err
}

// Backup has a control plane make a backup, and saves it on the workstation: in a new file, or under a new name in a directory.
func Backup(ctx context.Context, sys *node.System, options Options, path string, recipients []string) (*output.Backup, error) {
	mode, _ := sys.Host.Files.Mode(path)
	inDirectory := mode.IsDir() || strings.HasSuffix(path, "/")
	if _, err := backupops.ParseRecipients(recipients); err != nil {
		return nil, err
	}
	if path == "-" {
		return nil, failure.Usage("a backup does not go to stdout; name a new file or a directory")
	}
	if !inDirectory && sys.Host.Exists(path) {
		return nil, failure.Usage("%s exists, and a backup never replaces a file", path)
	}
	call, result := remote.Call{Args: []string{"backup", "create", transferPath}, Quiet: true}, &output.Backup{}
	for _, recipient := range recipients {
		call.Args = append(call.Args, "--recipient="+recipient)
	}
	return result, withSession(ctx, sys, options, func(ctx context.Context, s *session) error {
		return s.whileHolding(ctx, func(ctx context.Context) error {
			if err := s.findLeader(ctx); err != nil {
				return err
			}
			if inDirectory {
				path = backup.NameIn(sys.Host, path, s.Leader.Name(), len(recipients) > 0)
			}
			err := s.withTransfer(ctx, s.Leader, func() error {
				return sys.Host.Files.WriteStream(path, 0o600, func(out io.Writer) error {
					if err := s.peers[s.Leader].Call(ctx, result, call); err != nil {
						return fmt.Errorf("%s: %w", s.Leader.Name(), err)
					}
					return s.peers[s.Leader].Get(ctx, transferPath, out)
				})
			})
			if err != nil {
				return err
			}
			for _, e := range result.Events {
				event.Warn(ctx, "%s: %s", s.Leader.Name(), e.Message)
			}
			journal.Record(s.op.Quiet(ctx), journal.Entry{Action: journal.Create, What: path})
			result.Operation, result.Path = s.op.Result(result.Kind), path
			return nil
		})
	})
}

// restorer brings a cluster back on the hosts of the file.
type restorer struct {
	*session
	source  backup.Source
	archive *backup.Archive
	// founder is the host on which the backup is restored. former are the other control planes, which must be reset first.
	founder *cluster.Host
	former  []*cluster.Host
	moved   output.Move
}

// Restore takes the cluster back to a backup, and then applies the file. The archive is decrypted on the workstation, so its key stays there.
func Restore(ctx context.Context, sys *node.System, options Options, from backupops.Source) (*output.ClusterResult, error) {
	source, archive, err := from.Open(ctx, sys.Host)
	if err != nil {
		return nil, err
	}
	return changeCluster(ctx, sys, options, func(ctx context.Context, s *session) (*output.ClusterResult, error) {
		r := &restorer{session: s, source: source, archive: archive}
		if err := r.prepare(ctx); err != nil {
			return nil, err
		}
		var steps cluster.Steps
		steps.Install(s.Hosts)
		steps.Prepare(archive.Config.Release(), s.Hosts)
		steps.InTurn(cluster.Reset, s.Stored, 1, r.former)
		steps.Together(cluster.Restore, s.Stored, r.founder)
		certain := len(steps)
		steps.InTurn(cluster.Join, s.Stored, len(s.Hosts), cluster.Select(s.Hosts, (*cluster.Host).IsReached, func(h *cluster.Host) bool {
			return h != r.founder && (h.IsControlPlane() || !h.IsMember())
		}))
		summary := fmt.Sprintf("This takes the cluster back to %s, and what was stored since is lost. The file is then applied, and a new host replaces any Node with its name or address.",
			archive.Created.Format("2006-01-02 15:04:05 MST"))
		if drained := cluster.Select(s.Hosts, func(h *cluster.Host) bool { return len(h.Preparation.Postponed) > 0 }); len(drained) > 0 {
			summary += "\nThese nodes are then drained, to get the kubelet and the runtime of the backup's version: " + cluster.Names(drained) + "."
		}
		return s.execute(ctx, plan.Plan{Summary: summary}, steps, func(ctx context.Context) error {
			if err := s.withTransfer(ctx, r.founder, func() error { return r.restore(ctx, steps[:certain]) }); err != nil {
				return err
			}
			return r.converge(ctx)
		})
	})
}

func (r *restorer) prepare(ctx context.Context) error {
	i := slices.IndexFunc(r.archive.Files, func(file host.File) bool { return file.Path == r.archive.Config.CertPath("ca.crt") })
	if i < 0 {
		return errors.New("the backup holds no CA")
	}
	saved, err := tokenops.NewJoinTarget(clusterinfo.Info{Server: "https://" + r.archive.Config.Endpoint(), CA: r.archive.Files[i].Data})
	if err != nil {
		return err
	}
	if err := r.checkHosts(ctx, saved.Pins, "the backup's"); err != nil {
		return err
	}
	if given, was := r.documents.version.String(), r.archive.Config.Release().String(); given != "" && given != was {
		return cluster.Refuse(fmt.Errorf("the backup is of %s, and the file says %s; set kubernetesVersion to the backup's, and upgrade afterwards", was, given))
	}
	r.imageRepository = r.archive.Config.Cluster.ImageRepository
	if err := r.findPreparations(ctx, r.archive.Config.Release()); err != nil {
		return err
	}
	if err := cluster.Refuse(r.CheckPrepared()); err != nil {
		return err
	}
	controlPlanes := r.controlPlanes()
	resumes := func(h *cluster.Host) bool { return h.Unfinished() == nodestate.Restore }
	r.founder = slices.Concat(cluster.Select(controlPlanes, resumes), cluster.Select(controlPlanes, (*cluster.Host).IsMember), controlPlanes)[0]
	r.former = cluster.Select(controlPlanes, (*cluster.Host).IsNode, func(h *cluster.Host) bool { return h != r.founder })
	return nil
}

func (r *restorer) restoreCall(flags ...string) remote.Call {
	args := []string{
		"backup", "restore", transferPath, "--yes", "--node-name=" + r.founder.Name(), "--cri-socket=" + r.documents.criSocket(r.founder),
		"--apiserver-advertise-address=" + r.documents.apiEndpoint(r.founder).AdvertiseAddress,
	}
	if endpoint := r.File.Cluster.ControlPlaneEndpoint; endpoint != "" && kubeinit.EndpointHost(endpoint) != kubeinit.EndpointHost(r.archive.Config.Endpoint()) {
		args = append(args, "--control-plane-endpoint="+endpoint)
	}
	return remote.Call{Args: append(args, flags...)}
}

func (r *restorer) restore(ctx context.Context, steps cluster.Steps) error {
	if err := r.rehearse(ctx); err != nil {
		return failure.InPhase(phaseOf(cluster.Restore, r.founder), fmt.Errorf("%s: %w", r.founder.Name(), err))
	}
	return r.runSteps(ctx, steps, func(ctx context.Context, step cluster.Step) error {
		return r.each(ctx, step, func(h *cluster.Host) error {
			if step.Action == cluster.Reset {
				// Keep the host's pre-upgrade backups, in case the backup being restored turns out to be the wrong one.
				call := r.documents.resetCall(h, r.ignoring("EtcdQuorum")...)
				call.ExpectedWarning = etcd.TwoVoters
				return r.change(ctx, step.Action, h, call)
			}
			var result output.RestoreResult
			// The check's own advice would mislead during this wait, so it is shown only if the wait times out.
			var refusal error
			stillListed, attempts := errors.New("the cluster still answers"), withoutRepeatedWarnings(ctx)
			err := repeatWhile(ctx, "the cluster to forget the control planes that were reset", func(err error) bool { return errors.Is(err, stillListed) }, func() error {
				refusal = r.peers[h].Call(attempts, &result, r.restoreCall(r.ignoring(r.File.Init.NodeRegistration.IgnorePreflightErrors...)...))
				if len(r.former) > 0 && slices.Contains(failure.Flatten(refusal).Checks, "ClusterAlive") {
					return stillListed
				}
				return refusal
			})
			if errors.Is(err, stillListed) {
				err = refusal
			}
			r.record(ctx, h, relabel(step.Action, h, result.Changes)...)
			r.moved = result.Move
			return err
		})
	})
}

// rehearse uploads the archive, and runs the restore's checks while the other control planes still have their data.
func (r *restorer) rehearse(ctx context.Context) error {
	file, err := r.sys.Host.Files.Open(r.source.Path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	plain, err := r.source.Decrypted(bufio.NewReader(file))
	if err == nil {
		err = r.peers[r.founder].Put(ctx, transferPath, plain)
	}
	if err != nil || len(r.former) == 0 {
		return err
	}
	call := r.restoreCall(append(r.ignoring(append([]string{"ClusterAlive"}, r.File.Init.NodeRegistration.IgnorePreflightErrors...)...), "--dry-run")...)
	call.Quiet = true
	return r.peers[r.founder].Call(ctx, &output.Operation{}, call)
}

// converge applies the file to the restored cluster, as Apply does.
func (r *restorer) converge(ctx context.Context) error {
	if err := r.survey(ctx, r.Hosts); err != nil {
		return err
	}
	if r.moved.FromEndpoint != r.moved.ToEndpoint {
		workers := cluster.Select(r.Hosts, (*cluster.Host).IsMember, cluster.Not((*cluster.Host).IsControlPlane))
		call := remote.Call{Args: []string{"node", "readdress", "--yes", "--control-plane-endpoint=" + r.moved.ToEndpoint}}
		err := r.each(ctx, cluster.Step{Action: cluster.Readdress, Hosts: workers}, func(h *cluster.Host) error { return r.change(ctx, cluster.Readdress, h, call) })
		if err != nil {
			return err
		}
	}
	steps, _, err := r.plan(ctx, true)
	if err == nil {
		err = r.runSteps(ctx, steps, r.do)
	}
	return failure.WithFix(err, "The backup is restored. `kubeinit cluster apply --prune` does the rest, without restoring it again.")
}
