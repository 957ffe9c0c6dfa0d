package etcd

import (
	"context"
	"regexp"
	"strconv"
)

// The alarms under which etcd refuses writes.
const (
	AlarmNoSpace = "NOSPACE"
	AlarmCorrupt = "CORRUPT"
)

// AlarmReader is a Membership that can also tell which alarms a member has raised.
type AlarmReader interface {
	Alarms(ctx context.Context, member Member) ([]string, error)
}

// statusAlarm is an alarm among the errors of a status. Each member lists the alarms of all.
var statusAlarm = regexp.MustCompile(`(?:memberID:(\d+)\s+)?alarm:(\w+)`)

// alarmOf returns the alarm that an error of a status stands for, or "", and whether it concerns the member with this ID.
func alarmOf(text string, id uint64) (alarm string, own bool) {
	match := statusAlarm.FindStringSubmatch(text)
	if match == nil {
		return "", false
	}
	return match[2], id == 0 || match[1] == "" || match[1] == strconv.FormatUint(id, 10)
}

// Alarms returns those of every member for a Member that has no ID.
func (c *client) Alarms(ctx context.Context, member Member) (alarms []string, err error) {
	if len(member.ClientURLs) == 0 {
		return nil, nil
	}
	reply, err := c.status(ctx, member.ClientURLs[0])
	for _, text := range reply.GetErrors() {
		if alarm, own := alarmOf(text, member.ID); own {
			alarms = append(alarms, alarm)
		}
	}
	return alarms, err
}
