package proxy

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/url"
	"regexp"
	"sync"
	"sync/atomic"
)

// Relay forwards a loopback port to one or more SQL servers. It does two things that
// toxiproxy cannot: it spreads connections over the servers as a load balancer does,
// and it can act on a COMMIT.
type Relay struct {
	// URL is the servers' URL by way of the relay.
	URL string

	listener net.Listener
	hosts    []string
	turn     atomic.Uint32
	onCommit atomic.Pointer[func() bool]
}

// StartRelay returns a relay to hosts, or to the host of rawURL if there are none.
// Stop it when done.
func StartRelay(rawURL string, hosts ...string) (*Relay, error) {
	u, err := url.Parse(rawURL)
	if err != nil {
		return nil, err
	}
	if len(hosts) == 0 {
		hosts = []string{u.Host}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	u.Host = listener.Addr().String()
	r := &Relay{URL: u.String(), listener: listener, hosts: hosts}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go r.serve(client)
		}
	}()
	return r, nil
}

// Stop refuses new connections. An open one lasts until either side closes it.
func (r *Relay) Stop() { _ = r.listener.Close() }

// SeesCommits lists the backends on which OnNextCommit works. SQL Server's driver does not
// send a commit as text.
var SeesCommits = []string{"mysql", "mariadb", "postgres"}

// OnNextCommit calls hook before the next COMMIT is passed on. If hook returns true, the
// server gets the COMMIT, and the client's connection is closed before the reply.
func (r *Relay) OnNextCommit(hook func() (loseReply bool)) { r.onCommit.Store(&hook) }

// dial connects to the next server that accepts, or returns nil.
func (r *Relay) dial() net.Conn {
	first := int(r.turn.Add(1))
	for i := range r.hosts {
		if server, err := net.Dial("tcp", r.hosts[(first+i)%len(r.hosts)]); err == nil {
			return server
		}
	}
	return nil
}

// preparedCommit is the name under which pgx keeps COMMIT prepared.
var preparedCommit = fmt.Appendf(nil, "stmtcache_%.24x", sha256.Sum256([]byte("COMMIT")))

// commitWord matches only the whole word, because other statements set autocommit.
var commitWord = regexp.MustCompile(`(?i)\bCOMMIT\b`)

// isCommit reports whether a client's message runs COMMIT, and does not only prepare it.
func isCommit(message []byte) bool {
	const postgresParse = 'P'
	return message[0] != postgresParse && (commitWord.Match(message) || bytes.Contains(message, preparedCommit))
}

func (r *Relay) serve(client net.Conn) {
	defer client.Close()
	server := r.dial()
	if server == nil {
		return
	}
	var replies sync.WaitGroup
	replies.Go(func() {
		_, _ = io.Copy(client, server)
		_ = client.Close()
	})
	for buffer := make([]byte, 32<<10); ; {
		n, err := client.Read(buffer)
		if err != nil {
			break
		}
		if r.onCommit.Load() != nil && isCommit(buffer[:n]) {
			if hook := r.onCommit.Swap(nil); hook != nil && (*hook)() {
				_ = client.Close()
			}
		}
		if _, err := server.Write(buffer[:n]); err != nil {
			break
		}
	}
	_ = server.(*net.TCPConn).CloseWrite() // The server still reads what was sent.
	replies.Wait()
	_ = server.Close()
}
