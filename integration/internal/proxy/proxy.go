// Package proxy puts toxiproxy between a test and one of its servers.
package proxy

import (
	"fmt"
	"net/url"
	"strings"

	toxiproxy "github.com/Shopify/toxiproxy/v2"
	"github.com/rs/zerolog"
)

// Proxy forwards a loopback port to a server.
type Proxy struct {
	*toxiproxy.Proxy
	// URL is the server's URL by way of the proxy.
	URL string
}

// Start returns a proxy for the server at rawURL. Stop it when done.
func Start(rawURL string) (*Proxy, error) {
	u, err := url.Parse(rawURL)
	if err != nil {
		return nil, err
	}
	server := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	p := toxiproxy.NewProxy(server, "db", "127.0.0.1:0", u.Host)
	if err := p.Start(); err != nil {
		return nil, err
	}
	u.Host = p.Listen
	return &Proxy{Proxy: p, URL: u.String()}, nil
}

// Directions of traffic.
const (
	Requests = "upstream"
	Replies  = "downstream"
)

// Delay holds traffic in one direction for ms milliseconds.
func (p *Proxy) Delay(direction string, ms int) error {
	return p.add(direction, "latency", fmt.Sprintf(`"latency":%d`, ms))
}

// Swallow drops traffic in one direction, and leaves the connections open.
func (p *Proxy) Swallow(direction string) error { return p.add(direction, "timeout", `"timeout":0`) }

func (p *Proxy) add(direction, kind, attributes string) error {
	_, err := p.Toxics.AddToxicJson(strings.NewReader(
		fmt.Sprintf(`{"type":%q,"stream":%q,"attributes":{%s}}`, kind, direction, attributes)))
	return err
}
