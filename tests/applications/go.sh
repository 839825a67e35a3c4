# Go builds a module, runs it, and passes a test that uses goroutines and a server.
printf 'module example.org/sum\n\ngo 1.19\n' >go.mod
cat >main.go <<'EOF'
package main

import "fmt"

func main() { fmt.Println("built") }
EOF
cat >main_test.go <<'EOF'
package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
)

func TestServesFiles(t *testing.T) {
	folder := t.TempDir()
	os.WriteFile(folder+"/page", []byte("served"), 0o644)
	server := httptest.NewServer(http.FileServer(http.Dir(folder)))
	defer server.Close()
	reply, err := http.Get(server.URL + "/page")
	if err != nil {
		t.Fatal(err)
	}
	if body, _ := io.ReadAll(reply.Body); string(body) != "served" {
		t.Fatalf("got %q", body)
	}
}
EOF
go build -o sum
test "$(./sum)" = built
go test -v | grep -- '--- PASS: TestServesFiles'
