package idempotency_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func readFile(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func listManualPages(t *testing.T) []string {
	pages, err := filepath.Glob("docs/*.md")
	require.NoError(t, err)
	require.NotEmpty(t, pages)
	return pages
}

func TestDocs_CodeBlocksExistInGoFiles(t *testing.T) {
	normalizeSpace := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	var source strings.Builder
	require.NoError(t, filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, ".go") {
			source.WriteString(normalizeSpace(readFile(t, path)))
		}
		return err
	}))
	for _, page := range listManualPages(t) {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(readFile(t, page), -1) {
			if !strings.Contains(source.String(), normalizeSpace(block[1])) {
				t.Errorf("%s has code that no Go file has:\n%s", page, block[1])
			}
		}
	}
}

func TestDocs_LinksResolve(t *testing.T) {
	listAnchors := func(path string) (anchors []string) {
		for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(readFile(t, path), -1) {
			words := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), "")
			anchors = append(anchors, strings.ReplaceAll(words, " ", "-"))
		}
		return anchors
	}
	for _, page := range append(listManualPages(t), "README.md", "CHANGELOG.md", "CONTRIBUTING.md") {
		prose := regexp.MustCompile("(?s)```.*?```|`[^`]*`").ReplaceAllString(readFile(t, page), "")
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(prose, -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			if _, err := os.Stat(target); assert.NoError(t, err, page) && link[2] != "" {
				assert.Contains(t, listAnchors(target), link[2], "%s links to %s", page, target)
			}
		}
	}
}
