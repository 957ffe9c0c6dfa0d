package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
)

// Keyspace is a Membership that can also read many keys, and discard their former values.
type Keyspace interface {
	// Scan visits each key under a prefix that ends with a slash, and returns the revision at which it has read them.
	Scan(ctx context.Context, prefix string, visit func(key string, value []byte) error) (revision int64, err error)
	// Compact discards the history before a revision.
	Compact(ctx context.Context, revision int64) error
	// Defragment rewrites each member's database without its free pages. A member does not answer meanwhile, so they go one at a time.
	Defragment(ctx context.Context) error
}

const (
	// scanPage fits in maxScanReply even if each value has etcd's largest size.
	scanPage           = 50
	maxScanReply       = 128 << 20
	maintenanceTimeout = 5 * time.Minute
)

// maintain makes a request that may take long.
func (c *client) maintain(ctx context.Context, endpoint string, request func(context.Context, *grpc.ClientConn) error) error {
	ctx, cancel := context.WithTimeout(ctx, maintenanceTimeout)
	defer cancel()
	return c.connected(ctx, endpoint, request)
}

func (c *client) Scan(ctx context.Context, prefix string, visit func(key string, value []byte) error) (int64, error) {
	if _, err := c.Members(ctx); err != nil {
		return 0, err
	}
	// 0 is the character after the slash.
	request := &pb.RangeRequest{Key: []byte(prefix), RangeEnd: []byte(strings.TrimSuffix(prefix, "/") + "0"), Limit: scanPage}
	for {
		var page *pb.RangeResponse
		err := c.maintain(ctx, c.voter, func(ctx context.Context, connection *grpc.ClientConn) (err error) {
			page, err = pb.NewKVClient(connection).Range(ctx, request, grpc.MaxCallRecvMsgSize(maxScanReply))
			return err
		})
		if err != nil {
			return 0, err
		}
		request.Revision = cmp.Or(request.Revision, page.Header.Revision)
		for _, pair := range page.Kvs {
			if err := visit(string(pair.Key), pair.Value); err != nil {
				return 0, err
			}
			request.Key = append(pair.Key, 0)
		}
		if !page.More {
			return request.Revision, nil
		}
	}
}

func (c *client) Compact(ctx context.Context, revision int64) error {
	if _, err := c.Members(ctx); err != nil {
		return err
	}
	err := c.maintain(ctx, c.voter, func(ctx context.Context, connection *grpc.ClientConn) error {
		_, err := pb.NewKVClient(connection).Compact(ctx, &pb.CompactionRequest{Revision: revision, Physical: true})
		return err
	})
	if errors.Is(err, rpctypes.ErrCompacted) {
		return nil
	}
	return err
}

func (c *client) Defragment(ctx context.Context) error {
	members, err := c.Members(ctx)
	if err != nil {
		return err
	}
	for _, member := range members {
		if err := c.Check(ctx, member); err != nil {
			return fmt.Errorf("etcd member %s: %w", member, err)
		}
	}
	for _, member := range members {
		err := c.maintain(ctx, member.ClientURLs[0], func(ctx context.Context, connection *grpc.ClientConn) error {
			_, err := pb.NewMaintenanceClient(connection).Defragment(ctx, &pb.DefragmentRequest{})
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
