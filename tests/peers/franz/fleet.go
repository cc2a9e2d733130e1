package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var (
	senderCount = flag.Int("senders", 1, "fleet: number of clients")
	duration    = flag.Duration("duration", time.Second, "fleet: how long to send for")
)

// What one client did: a latency for each acknowledged reading.
type sender struct {
	client      *kgo.Client
	LatenciesUs []int64 `json:"latencies_us"`
}

// Client number n sends line (n + i) of standard input as its reading i, keyed "sensor-n", to partition n modulo
// -partitions, and waits for the acknowledgement before the next. Reading 0 sets the connection up and is not timed.
// Prints "ready" before the timed part, "done" after it, and then the senders as JSON.
func fleet() {
	input, err := io.ReadAll(os.Stdin)
	check(err)
	lines := bytes.Split(bytes.TrimSpace(input), []byte("\n"))
	senders := make([]sender, *senderCount)
	send := func(n, i int) {
		record := &kgo.Record{
			Key:       fmt.Appendf(nil, "sensor-%d", n),
			Value:     lines[(n+i)%len(lines)],
			Partition: int32(n % *partitions),
		}
		check(senders[n].client.ProduceSync(ctx, record).FirstErr())
	}
	together := func(work func(n int)) {
		var running sync.WaitGroup
		for n := range senders {
			running.Go(func() { work(n) })
		}
		running.Wait()
	}

	together(func(n int) {
		senders[n].client = connect(kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()),
			kgo.RecordPartitioner(kgo.ManualPartitioner()))
		send(n, 0)
	})
	fmt.Println("ready")
	deadline := time.Now().Add(*duration)
	together(func(n int) {
		for sent := time.Now(); sent.Before(deadline); sent = time.Now() {
			send(n, len(senders[n].LatenciesUs)+1)
			senders[n].LatenciesUs = append(senders[n].LatenciesUs, time.Since(sent).Microseconds())
		}
	})
	fmt.Println("done")
	check(json.NewEncoder(os.Stdout).Encode(senders))
}
