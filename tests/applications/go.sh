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

# Many goroutines, each on a small stack, reach a patched call while the profiler signals them.
cat >stacks_test.go <<'EOF'
package main

import (
	"io"
	"os"
	"runtime/pprof"
	"sync"
	"testing"
)

func TestAsksOnSmallStacks(t *testing.T) {
	want, err := os.Stat("go.mod")
	if err != nil {
		t.Fatal(err)
	}
	if err := pprof.StartCPUProfile(io.Discard); err != nil {
		t.Fatal(err)
	}
	defer pprof.StopCPUProfile()
	var group sync.WaitGroup
	for i := 0; i < 200; i++ {
		group.Add(1)
		go func() {
			defer group.Done()
			for j := 0; j < 200; j++ {
				if got, err := os.Stat("go.mod"); err != nil || got.Size() != want.Size() {
					t.Errorf("got %v, %v", got, err)
				}
			}
		}()
	}
	group.Wait()
}
EOF
go test -v -run SmallStacks | grep -- '--- PASS: TestAsksOnSmallStacks'
