package idempotency_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/idempotency/idempotency"

func runCommand(t *testing.T, dir, program string, args ...string) string {
	cmd := exec.CommandContext(t.Context(), program, args...)
	var stderr strings.Builder
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return string(out)
}

func TestReadme_ProgramRuns(t *testing.T) {
	if testing.Short() {
		t.Skip("it links a program")
	}
	t.Parallel()
	readme, err := os.ReadFile("README.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllSubmatch(readme, -1)
	require.Len(t, blocks, 1)
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "main.go"), blocks[0][1], 0o600))
	runCommand(t, ".", "go", "build", "-o", filepath.Join(dir, "shop"), filepath.Join(dir, "main.go"))
	// On a slow disk, GORM prints warnings between the program's own lines.
	lines := regexp.MustCompile(`(?m)^payment .*`).FindAllString(runCommand(t, dir, filepath.Join(dir, "shop")), -1)
	assert.Equal(t, []string{"payment 1, replayed: false", "payment 1, replayed: true"}, lines)
}

func TestImports_PostgreSQLApplicationLinksNoOtherDriver(t *testing.T) {
	t.Parallel()
	deps := runCommand(t, ".", "go", "list", "-deps", "-f", "{{if not .Standard}}{{.ImportPath}} {{if .CgoFiles}}cgo{{end}}{{end}}",
		"gorm.io/driver/postgres", module, module+"/idemhttp", module+"/importer", module+"/repository/memrepo")
	require.Contains(t, deps, "jackc/pgx")
	assert.Empty(t, regexp.MustCompile(`.*(mysql|sqlite|mssql|sqlserver|redis|grpc|protobuf|opentelemetry|testify|cobra|cgo).*`).FindAllString(deps, -1))
}
