package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var (
	senderCount = flag.Int("senders", 1, "fleet: number of clients")
	duration    = flag.Duration("duration", time.Second, "fleet: how long to send for")
)

// Client number n sends lines of standard input, starting n shares of the way in, keyed "sensor-n", to partition n
// modulo -partitions, and waits for each acknowledgement. Its first reading sets the connection up and is not timed.
// Pauses before the timed part and after it, then prints each client's latencies as JSON.
func fleet() {
	input, err := io.ReadAll(os.Stdin)
	check(err)
	lines := bytes.Split(bytes.TrimSpace(input), []byte("\n"))
	senders := make([]*kgo.Client, *senderCount)
	latenciesUs := make([][]int64, *senderCount)
	send := func(n, i int) {
		record := &kgo.Record{
			Key:       fmt.Appendf(nil, "sensor-%d", n),
			Value:     lines[(n*len(lines)/len(senders)+i)%len(lines)],
			Partition: int32(n % *partitions),
		}
		check(senders[n].ProduceSync(ctx, record).FirstErr())
	}
	together := func(work func(n int)) {
		var running sync.WaitGroup
		for n := range senders {
			running.Go(func() { work(n) })
		}
		running.Wait()
	}

	together(func(n int) {
		senders[n] = connect(kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()),
			kgo.RecordPartitioner(kgo.ManualPartitioner()))
		latenciesUs[n] = []int64{}
		send(n, 0)
	})
	pause("ready")
	deadline := time.Now().Add(*duration)
	together(func(n int) {
		for sent := time.Now(); sent.Before(deadline); sent = time.Now() {
			send(n, len(latenciesUs[n])+1)
			latenciesUs[n] = append(latenciesUs[n], time.Since(sent).Microseconds())
		}
	})
	pause("done")
	check(json.NewEncoder(os.Stdout).Encode(latenciesUs))
}

// Logs the reason and waits for SIGCONT, so that the benchmark can read its counters.
func pause(reason string) {
	resumed := make(chan os.Signal, 1)
	signal.Notify(resumed, syscall.SIGCONT)
	log.Print(reason)
	<-resumed
}
