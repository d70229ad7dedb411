package idemhttp

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"slices"

	"github.com/idempotency/idempotency/internal/canon"
)

// maxMultipartItems limits a body's parts and part headers together, because mime/multipart
// allocates far more for each than its size. It admits every form that ParseMultipartForm does.
const maxMultipartItems = 1000 + 10_000

var errTooManyParts = problemTooLarge.
	withDetail(fmt.Sprintf("The limit is %d parts and part headers.", maxMultipartItems)).
	causedBy(fmt.Errorf("the multipart body has more than %d parts and part headers", maxMultipartItems))

// hashMultipart hashes the headers and content of each part, sorted by field name. It hashes
// a malformed body by its bytes. Its only error is errTooManyParts.
func hashMultipart(body []byte, boundary string) ([32]byte, error) {
	type hashedPart struct {
		name string
		sum  [32]byte
	}
	var parts []hashedPart
	reader, itemCount := multipart.NewReader(bytes.NewReader(body), boundary), 0
	content := bytes.NewBuffer(make([]byte, 0, len(body)+bytes.MinRead))
	for {
		part, err := reader.NextRawPart()
		if err == io.EOF && len(parts) > 0 { //nolint:errorlint // A wrapped EOF means a truncated body.
			break
		}
		if err == nil {
			content.Reset()
			_, err = content.ReadFrom(part)
		}
		if err != nil {
			return canon.Bytes(body), nil
		}
		itemCount++
		for _, values := range part.Header {
			itemCount += len(values)
		}
		if itemCount > maxMultipartItems {
			return [32]byte{}, errTooManyParts
		}
		parts = append(parts, hashedPart{part.FormName(), hashPart(part, content.Bytes())})
	}
	slices.SortStableFunc(parts, func(a, b hashedPart) int { return cmp.Compare(a.name, b.name) })
	sums := make([]byte, 0, 32*len(parts))
	for _, part := range parts {
		sums = append(sums, part.sum[:]...)
	}
	return canon.Bytes(sums), nil
}

// hashPart hashes one part's content and headers.
func hashPart(part *multipart.Part, content []byte) [32]byte {
	sum, isHashed := [32]byte{}, false
	if contentType := part.Header.Get("Content-Type"); contentType != "" && part.FileName() == "" {
		if mediaType, _, _ := mime.ParseMediaType(contentType); isJSON(mediaType) {
			sum, isHashed = canon.JSON(content)
		}
	}
	if !isHashed {
		sum = canon.Bytes(content)
	}
	encoded := append(make([]byte, 0, 256), sum[:]...)
	for _, name := range slices.Sorted(maps.Keys(part.Header)) {
		for _, value := range part.Header[name] {
			encoded = appendSized(appendSized(encoded, name), value)
		}
	}
	return canon.Bytes(encoded)
}
