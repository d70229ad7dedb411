package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/response"
)

// answer holds the flags that say what a retry is to get.
type answer struct {
	result                            string
	status                            int
	hasStatus                         bool // The flag --status was given.
	headers                           []string
	body                              string
	grpcStatus, grpcMessage, grpcType string
}

// encode returns the answer as it is stored, and the caller that can replay it. The result
// is nil if no flag was given.
func (a answer) encode() (idempotency.Raw, caller, error) {
	isGRPC, hasContent := a.grpcStatus+a.grpcMessage+a.grpcType != "", a.body != "" || len(a.headers) > 0
	switch {
	case a.result != "" && (a.hasStatus || isGRPC || hasContent), a.hasStatus && isGRPC:
		return nil, unknownCaller, errors.New("give one kind of answer: --result, --status or --grpc-status")
	case a.result != "":
		result, err := readTextOrFile(a.result)
		if err == nil && len(result) == 0 {
			err = errors.New("the file of --result is empty")
		}
		return result, codeCaller, err
	case a.hasStatus:
		reply, err := a.buildHTTPReply()
		return reply.Encode(), httpCaller, err
	case isGRPC:
		reply, err := a.buildGRPCReply()
		return reply.Encode(), grpcCaller, err
	case hasContent:
		return nil, unknownCaller, errors.New("--header and --body need --status or --grpc-status")
	}
	return nil, unknownCaller, nil
}

func (a answer) buildHTTPReply() (*response.Stored, error) {
	body, bodyErr := readTextOrFile(a.body)
	headers, err := parseHeaders(a.headers, httpHeader, http.CanonicalHeaderKey)
	switch {
	case bodyErr != nil || err != nil:
		return nil, errors.Join(bodyErr, err)
	case a.status < 200 || a.status > 599:
		return nil, fmt.Errorf("--status %d is not between 200 and 599", a.status)
	case len(body) > 0 && (a.status == http.StatusNoContent || a.status == http.StatusNotModified):
		return nil, fmt.Errorf("a response with status %d has no body", a.status)
	}
	if headers["Content-Type"] == nil && json.Valid(body) {
		headers["Content-Type"] = []string{"application/json"}
	}
	return &response.Stored{Code: a.status, Fields: buildFields(headers), Body: body}, nil
}

func (a answer) buildGRPCReply() (*response.Stored, error) {
	status, statusErr := parseGRPCCode(cmp.Or(a.grpcStatus, "OK"))
	body, bodyErr := readTextOrFile(a.body)
	headers, err := parseHeaders(a.headers, grpcHeader, strings.ToLower)
	var message proto.Message = &spb.Status{Code: status, Message: a.grpcMessage}
	switch err := errors.Join(statusErr, bodyErr, err); {
	case err != nil:
		return nil, err
	case status != 0 && a.grpcType+a.body != "":
		return nil, errors.New("only the status OK has --grpc-type and --body")
	case status != 0:
	case a.grpcMessage != "" || !protoreflect.FullName(a.grpcType).IsValid():
		return nil, errors.New("the status OK needs --grpc-type, such as shop.v1.Payment, and has no --grpc-message")
	case proto.Unmarshal(body, new(emptypb.Empty)) != nil:
		return nil, errors.New("--body is not in protobuf's binary form, which protoc --encode writes")
	default:
		message = &anypb.Any{TypeUrl: "type.googleapis.com/" + a.grpcType, Value: body}
	}
	if body, err = proto.Marshal(message); err != nil {
		return nil, err
	}
	return &response.Stored{Code: int(status), Fields: buildFields(headers), Body: body}, nil
}

// parseGRPCCode accepts a code as 5, NOT_FOUND or NotFound.
func parseGRPCCode(text string) (int32, error) {
	plain := strings.NewReplacer("_", "", "LL", "L") // Go spells CANCELLED as Canceled.
	for number, name := range code.Code_name {
		if text == strconv.Itoa(int(number)) || plain.Replace(strings.ToUpper(text)) == plain.Replace(name) {
			return number, nil
		}
	}
	return 0, fmt.Errorf("--grpc-status %q is not a gRPC code, such as NOT_FOUND or 5", text)
}

// These match a header that the protocol can carry, and capture its name and value.
var (
	httpHeader = regexp.MustCompile("^([-0-9A-Za-z!#$%&'*+.^_`|~]+):[ \t]*([^[:cntrl:]]*)$")
	grpcHeader = regexp.MustCompile(`^([-0-9A-Za-z_.]+):[ \t]*([ -~]*)$`)
	// serverHeader matches the headers that describe the transfer, which the server sets.
	serverHeader = regexp.MustCompile(`(?i)^(content-length|content-encoding|transfer-encoding|connection|trailer|grpc-.*)$`)
)

func parseHeaders(lines []string, valid *regexp.Regexp, canonical func(string) string) (map[string][]string, error) {
	headers := map[string][]string{}
	for _, line := range lines {
		match := valid.FindStringSubmatch(line)
		if match == nil {
			return nil, fmt.Errorf("--header %q is not a valid 'Name: value'", line)
		}
		name := canonical(match[1])
		if serverHeader.MatchString(name) {
			return nil, fmt.Errorf("--header %s is for the server to set: leave it out", name)
		}
		headers[name] = append(headers[name], match[2])
	}
	return headers, nil
}

func buildFields(headers map[string][]string) (fields []response.Field) {
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		fields = append(fields, response.Field{Kind: response.Set, Name: name, Values: headers[name]})
	}
	return fields
}

// readTextOrFile returns a flag's value, or the content of the file that it names as @path.
func readTextOrFile(value string) ([]byte, error) {
	if path, ok := strings.CutPrefix(value, "@"); ok {
		return readFile(path)
	}
	return []byte(value), nil
}

// readFile refuses a file over 1 MiB, which is the default limit on a result.
func readFile(path string) ([]byte, error) {
	const limit = 1 << 20
	f, err := os.Open(path) //nolint:gosec // The operator names the file.
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, limit+1))
	if err == nil && len(data) > limit {
		return nil, errors.New("the file is larger than 1 MiB")
	}
	return data, err
}
