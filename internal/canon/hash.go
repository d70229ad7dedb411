package canon

import (
	"bytes"
	"crypto/sha256"
)

// emptyObjectMarker stands for emptyObject in parser.out, which would otherwise be eleven
// times the size of `[{},{},…]`.
const emptyObjectMarker = '}'

var emptyObject = sha256.New().Sum([]byte{'{'})

// hashSpans returns the SHA-256 of the concatenated spans of out, with emptyObject in place
// of each marker.
func hashSpans(out []byte, spans []span) (sum [sha256.Size]byte) {
	digest := sha256.New()
	for _, s := range spans {
		values := out[s.start:s.end]
		if bytes.IndexByte(values, emptyObjectMarker) >= 0 {
			for i := indexMarker(values); i >= 0; i = indexMarker(values) {
				digest.Write(values[:i])
				digest.Write(emptyObject)
				values = values[i+1:]
			}
		}
		digest.Write(values)
	}
	digest.Sum(sum[:0])
	return sum
}

// indexMarker returns the index of the first emptyObjectMarker in a sequence of canonical
// values, or -1. It skips strings and hashes, which may contain the same byte.
func indexMarker(values []byte) int {
	for i := 0; i < len(values); {
		switch values[i] {
		case emptyObjectMarker:
			return i
		case '"':
			i += stringSize(values[i:])
		case '{':
			i += objectSize
		default:
			i++
		}
	}
	return -1
}
