package response_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/response"
)

const storedReply = "\x01\xc9\x01\x02\x00\x08Location\x01\x02/1\x01\x04Vary\x02\x01a\x01bbody"

// Stored records hold this encoding, so it must never change.
func TestEncode_FormatIsPinned(t *testing.T) {
	reply := &response.Stored{Code: 201, Body: []byte("body"), Fields: []response.Field{
		{Kind: response.Set, Name: "Location", Values: []string{"/1"}},
		{Kind: response.Add, Name: "Vary", Values: []string{"a", "b"}},
	}}
	assert.Equal(t, storedReply, string(reply.Encode()))
	decoded, err := response.Decode([]byte(storedReply))
	require.NoError(t, err)
	assert.Equal(t, reply, decoded)
	assert.True(t, decoded.IsHTTP())
	assert.False(t, (&response.Stored{Code: 16}).IsHTTP())
}

func TestKindOf(t *testing.T) {
	assert.Equal(t, response.KindHTTP, response.KindOf([]byte(storedReply)))
	assert.Equal(t, response.KindGRPC, response.KindOf((&response.Stored{Code: 5}).Encode()))
	for _, other := range []string{"", "1", `{"id":1}`, "\x00pb", "\x01"} {
		assert.Empty(t, response.KindOf([]byte(other)), "%q", other)
	}
	assert.Equal(t, response.KindHTTP, response.KindOfLabel("HTTP POST /payments"))
	assert.Equal(t, response.KindGRPC, response.KindOfLabel("gRPC /shop.Bank/Pay"))
	assert.Empty(t, response.KindOfLabel("refund"))
}

func FuzzDecode(f *testing.F) {
	for n := range len(storedReply) + 1 {
		f.Add([]byte(storedReply[:n]))
	}
	f.Add([]byte(`{"id":1}`))
	f.Add([]byte("\x02\x00\x00"))
	f.Add([]byte("\x01\x00\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"))
	f.Fuzz(func(t *testing.T, data []byte) {
		reply, err := response.Decode(data)
		if err != nil {
			require.ErrorIs(t, err, response.ErrMalformed)
			return
		}
		encoded := reply.Encode()
		assert.LessOrEqual(t, len(encoded), len(data), "decoding invents nothing")
		again, err := response.Decode(encoded)
		require.NoError(t, err)
		assert.Equal(t, reply, again)
	})
}
