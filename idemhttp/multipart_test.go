package idemhttp_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/idemhttp"
)

const multipartType = "multipart/form-data; boundary=x"

// repeatPart returns a multipart body of count copies of a part.
func repeatPart(header, content string, count int) string {
	return strings.Repeat("--x\r\n"+header+"\r\n"+content+"\r\n", count) + "--x--\r\n"
}

func computeMultipartPayload(t *testing.T, body []byte) (any, error) {
	r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", nil)
	r.Header.Set("Content-Type", multipartType)
	return idemhttp.Payload(r, body)
}

// Stored records hold a hash of this, so it must never change.
func TestPayload_MultipartHashIsPinned(t *testing.T) {
	payload, err := computeMultipartPayload(t, []byte("--x\r\n"+
		"Content-Disposition: form-data; name=b\r\nContent-Type: application/json\r\nLink: 2\r\nLink: 1\r\n\r\n{\"b\": 1, \"a\": 2}\r\n--x\r\n"+
		"Content-Disposition: form-data; name=a; filename=a.json\r\nContent-Type: application/json\r\n\r\n[ 1 ]\r\n--x\r\n"+
		"Content-Disposition: form-data; name=a\r\n\r\nsecond\r\n"+repeatPart("", "", 2)))
	require.NoError(t, err)
	assert.Equal(t, "04504f535402000000e73ad29b6a439c3b4db7021bddfa8d0a732582c87f90e6b695003d81aafdda31", fmt.Sprintf("%x", payload))
}

func TestPayload_MultipartAllocationIsBounded(t *testing.T) {
	const size, disposition = 1 << 20, "Content-Disposition: form-data; name=a\r\n"
	maxRatio := 8.0
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		maxRatio = 36 // The race detector makes sync.Pool drop buffers, of which mime/multipart takes one for each part.
	}
	for _, c := range []struct{ name, body string }{
		{"empty parts", repeatPart("", "", size/9)},
		{"empty fields", repeatPart(disposition, "", size/50)},
		{"many headers", repeatPart(strings.Repeat("A:\r\n", 5000), "", size/20_000)},
		{"1000 fields", repeatPart(disposition, strings.Repeat("y", 1000), 1000)},
		{"one file", repeatPart(disposition, strings.Repeat("y", size), 1)},
	} {
		t.Run(c.name, func(t *testing.T) {
			body := []byte(c.body)
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			_, _ = computeMultipartPayload(t, body)
			runtime.ReadMemStats(&after)
			ratio := float64(after.TotalAlloc-before.TotalAlloc) / float64(len(body))
			t.Logf("allocated %.1f times the body's size", ratio)
			assert.LessOrEqual(t, ratio, maxRatio)
		})
	}
}

func TestPayload_MultipartLimit(t *testing.T) {
	r := newRig(t, nil, echo)
	post := func(body string) response { return r.do(r.request("POST /", body, "Content-Type: "+multipartType)) }
	tooMany := post(repeatPart("", "", 11_001))
	tooMany.is(t, 413, idemhttp.TypeTooLarge)
	assert.Contains(t, tooMany.body, "11000 parts and part headers")
	assert.Equal(t, 201, post(repeatPart(strings.Repeat("A: 1\r\n", 10), "", 1000)).status, "the largest form that net/http parses")
}
