package etcd

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// stallLimit ends a snapshot from a member that has stopped sending.
const stallLimit = 30 * time.Second

func (c *client) Snapshot(ctx context.Context, begin func(size int64) (io.Writer, error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stalled := time.AfterFunc(stallLimit, cancel)
	defer stalled.Stop()
	// A failure to write is not etcd's, and keeps its own error.
	var unwritten error
	err := c.connected(ctx, c.given[0], func(ctx context.Context, connection *grpc.ClientConn) error {
		stream, err := pb.NewMaintenanceClient(connection).Snapshot(ctx, &pb.SnapshotRequest{})
		if err != nil {
			return err
		}
		var out io.Writer
		var left int64
		hash := sha256.New()
		for {
			part, err := stream.Recv()
			if err != nil {
				return err
			}
			stalled.Stop()
			if out == nil {
				left = int64(part.RemainingBytes) + int64(len(part.Blob))
				if out, unwritten = begin(left + sha256.Size); unwritten != nil {
					return nil //nolint:nilerr // It is not etcd's error, and is returned below.
				}
			}
			if _, unwritten = out.Write(part.Blob); unwritten != nil {
				return nil //nolint:nilerr // As above.
			}
			// The checksum comes by itself, after the database.
			if left <= 0 {
				if !bytes.Equal(part.Blob, hash.Sum(nil)) {
					return errors.New("the snapshot does not match its checksum")
				}
				return nil
			}
			hash.Write(part.Blob)
			left -= int64(len(part.Blob))
			stalled.Reset(stallLimit)
		}
	})
	return cmp.Or(unwritten, err)
}
