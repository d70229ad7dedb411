package main

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/response"
)

// decodeStoredReply returns the HTTP response or gRPC reply that r holds, or nil.
func decodeStoredReply(r idempotency.Record) *response.Stored {
	data := []byte(r.Result)
	if r.Err != nil {
		data = r.Err.Detail
	}
	reply, _ := response.Decode(data) // An error means that it is some other result.
	return reply
}

// replyView is a stored reply as it is printed.
type replyView struct {
	Protocol   string              `json:"protocol"`
	Status     int                 `json:"status"`
	Headers    map[string][]string `json:"headers,omitempty"`
	Trailers   map[string][]string `json:"trailers,omitempty"`
	Message    string              `json:"message,omitempty"` // This is the message of a gRPC status.
	Type       string              `json:"type,omitempty"`    // This is the type of a gRPC reply.
	Body       string              `json:"body,omitempty"`
	BodyBase64 []byte              `json:"body_base64,omitempty"` // This holds a body that is not text.
}

func newReplyView(r *response.Stored) *replyView {
	v := &replyView{Protocol: "gRPC", Status: r.Code, Headers: map[string][]string{}, Trailers: map[string][]string{}}
	for _, f := range r.Fields {
		fields := v.Headers
		if f.Kind == response.Trailer {
			fields = v.Trailers
		}
		fields[f.Name] = append(fields[f.Name], f.Values...)
	}
	var message anypb.Any
	var failure spb.Status
	switch {
	case r.IsHTTP():
		v.Protocol = "HTTP"
		if body := decompressBody(v.Headers, r.Body); utf8.Valid(body) {
			v.Body = string(body)
		} else {
			v.BodyBase64 = body
		}
	case r.Code == 0 && proto.Unmarshal(r.Body, &message) == nil:
		v.Type, v.BodyBase64 = string(message.MessageName()), message.GetValue()
		// The tool does not know the service's types, so it shows the fields by their numbers.
		if fields := new(emptypb.Empty); proto.Unmarshal(message.GetValue(), fields) == nil {
			v.Body = prototext.MarshalOptions{EmitUnknown: true}.Format(fields)
		}
	case r.Code != 0 && proto.Unmarshal(r.Body, &failure) == nil:
		v.Message = failure.GetMessage()
		for _, detail := range failure.GetDetails() {
			v.Body += prototext.MarshalOptions{}.Format(detail) + "\n"
		}
	default:
		v.BodyBase64 = r.Body
	}
	return v
}

// decompressBody returns a gzipped body unzipped, unless it is damaged or would exceed 16 MiB.
func decompressBody(h http.Header, body []byte) []byte {
	const limit = 16 << 20
	if z, err := gzip.NewReader(bytes.NewReader(body)); err == nil && strings.EqualFold(h.Get("Content-Encoding"), "gzip") {
		if plain, err := io.ReadAll(io.LimitReader(z, limit+1)); err == nil && len(plain) <= limit {
			return plain
		}
	}
	return body
}

func (v *replyView) buildRows() [][]string {
	name := http.StatusText(v.Status)
	if v.Protocol == "gRPC" {
		name = code.Code(v.Status).String()
	}
	rows := [][]string{{"REPLY", fmt.Sprint(v.Protocol, " ", v.Status, " ", name)}}
	add := func(heading, text string) {
		if text != "" {
			rows = append(rows, []string{heading, escapeLine(text)})
		}
	}
	addFields := func(heading string, fields map[string][]string) {
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			for _, value := range fields[name] {
				add(heading, name+": "+value)
			}
		}
	}
	addFields("HEADER", v.Headers)
	addFields("TRAILER", v.Trailers)
	add("MESSAGE", v.Message)
	add("TYPE", v.Type)
	heading := "BODY"
	for line := range strings.Lines(v.Body) {
		rows, heading = append(rows, []string{heading, escapeLine(strings.TrimRight(line, "\r\n"))}), ""
	}
	if v.Body == "" && len(v.BodyBase64) > 0 {
		add("BODY", fmt.Sprintf("%d bytes that are not text, which --json prints in base64", len(v.BodyBase64)))
	}
	return rows
}
