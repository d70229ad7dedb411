package redisrepo

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

// checkClientType accepts only the clients that always send a key to the primary that owns it,
// and whose primaries can be listed. A wrapper could hide any other client.
func checkClientType(client redis.UniversalClient) error {
	switch client.(type) {
	case *redis.Client, *redis.ClusterClient:
		if !reflect.ValueOf(client).IsNil() {
			return nil
		}
	case nil:
	default:
		return fmt.Errorf("a %T may send a key to a server that does not have it, so its command would run again: "+
			"pass a *redis.Client or a *redis.ClusterClient, and instrument it with AddHook", client)
	}
	return errors.New("the client is nil")
}

// checkScripts runs a script on every primary. A key is acquired without one, so a user who
// cannot run scripts would otherwise lose every result.
func (r *Repository) checkScripts(ctx context.Context, primaryCount int) error {
	keys, err := r.findProbeKeys(ctx, primaryCount)
	if err != nil {
		return err
	}
	for _, key := range keys {
		err := r.runWithRetry(ctx, func() error {
			if err := r.client.Eval(ctx, probeScript.source, []string{key}).Err(); err != nil {
				return err
			}
			err := r.client.EvalSha(ctx, probeScript.hash, []string{key}).Err()
			if redis.HasErrorPrefix(err, "NOSCRIPT") { // The command is allowed, and the script cache was flushed.
				return nil
			}
			return err
		})
		if err != nil {
			return fmt.Errorf("run a script, which needs EVAL, EVALSHA, TIME, GET and PTTL on the keys under %q: %w", r.prefix, err)
		}
	}
	return nil
}

// findProbeKeys returns an unused key under the prefix for each primary that can own one.
func (r *Repository) findProbeKeys(ctx context.Context, primaryCount int) ([]string, error) {
	const slotCount = 16384
	cluster, ok := r.client.(*redis.ClusterClient)
	if !ok {
		return []string{r.prefix + "probe"}, nil
	}
	keys := map[*redis.Client]string{}
	for i := 0; i < slotCount && len(keys) < primaryCount; i++ {
		key := r.prefix + "probe" + strconv.Itoa(i)
		primary, err := cluster.MasterForKey(ctx, key)
		if err != nil {
			return nil, err
		}
		keys[primary] = key
	}
	return slices.Collect(maps.Values(keys)), nil
}

// checkServers refuses servers that can lose keys, unless o accepts that. It reads INFO,
// because hosted servers disable CONFIG.
func (r *Repository) checkServers(ctx context.Context, o *Options) error {
	checkLoss := !o.AllowLoss && o.Replicas == 0
	if checkLoss && usesSentinel(r.client) {
		return errReplicasNotStated
	}
	servers, err := r.primaries(ctx)
	if err != nil {
		return err
	}
	hasSetGet := true
	for _, server := range servers {
		info := redis.NewInfoCmd(ctx, "info")
		if err := server.Process(ctx, info); err != nil && (checkLoss || !o.AllowEviction) {
			return fmt.Errorf("read the server's settings with INFO: %w", err)
		}
		if policy := info.Item("Memory", "maxmemory_policy"); policy != "noeviction" && !o.AllowEviction {
			return fmt.Errorf("maxmemory-policy is %q, so the server may evict live keys and commands would run again: "+
				"set it to noeviction, or set Options.AllowEviction", policy)
		}
		if checkLoss {
			if err := checkLoneServer(ctx, server, info); err != nil {
				return err
			}
		}
		// A proxy may send a script to the shard of its first key, so several keys share a
		// script only on a server that says it holds them all.
		_, single := r.client.(*redis.Client)
		r.multiKey.Store(single && info.Item("Cluster", "cluster_enabled") == "0")
		hasSetGet = hasSetGet && majorVersion(info) >= 7
	}
	r.hasSetGet.Store(hasSetGet)
	return r.checkScripts(ctx, len(servers))
}

// majorVersion returns the first number of the Redis version that a server reports, or 0.
func majorVersion(info *redis.InfoCmd) int {
	text, _, _ := strings.Cut(info.Item("Server", "redis_version"), ".")
	major, _ := strconv.Atoi(text)
	return major
}

var errReplicasNotStated = errors.New("the server is replicated, so a failover can lose acknowledged keys and commands would run again: " +
	"set Options.Replicas to the number of replicas that each primary has, or set Options.AllowLoss")

// checkLoneServer requires that server has an append-only file and no replica.
func checkLoneServer(ctx context.Context, server redis.UniversalClient, info *redis.InfoCmd) error {
	connected := info.Item("Replication", "connected_slaves")
	if connected != "" && connected != "0" || info.Item("Replication", "role") == "slave" {
		return errReplicasNotStated
	}
	if info.Item("Cluster", "cluster_enabled") == "1" {
		// This also lists the replicas that are not connected at the moment.
		nodes, err := server.ClusterNodes(ctx).Result()
		if err != nil {
			return fmt.Errorf("list the cluster's nodes: %w", err)
		}
		for node := range strings.Lines(nodes) {
			if fields := strings.Fields(node); len(fields) > 2 && strings.Contains(fields[2], "slave") {
				return errReplicasNotStated
			}
		}
	}
	if info.Item("Persistence", "aof_enabled") != "1" {
		return errors.New("the server has no append-only file, so a crash can lose acknowledged keys and commands would run again: " +
			"set appendonly to yes, or set Options.AllowLoss")
	}
	return nil
}

// usesSentinel recognises the clients of NewFailoverClient and NewFailoverClusterClient.
func usesSentinel(client redis.UniversalClient) bool {
	switch client := client.(type) {
	case *redis.Client:
		return client.Options().Addr == "FailoverClient"
	case *redis.ClusterClient:
		return client.Options().ClusterSlots != nil
	}
	return false
}
