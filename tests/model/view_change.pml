// A model of how a sync job changes its view while trainers are added, dropped and restarted.
// `./dev model` checks it with SPIN. "Recovery" in docs/architecture.md describes the protocol.
//
// The assertions say that two views never both commit a step. In full:
//   1. A pserver applies the steps in order, and each of them once.
//   2. A pserver counts a commit only if a member of its view made that commit in that view.
//   3. A step is complete once every pserver has answered it in one view. Each step completes
//      once, and a view begins exactly at the last complete step.
//   4. The pservers are never more than one step apart, and some version can be served by all.
// One step may still be applied in one view by one pserver, and in a later view by the other.
//
// The model has no queues. Each action is the arrival of a message at a pserver, and is possible
// from the moment at which that message could have been sent. It may happen at any later time, or
// never. That covers delay and loss, trainers that die or freeze, and a launcher that is wrong.
//
// Bounds: two pservers, three trainer ids, two steps and two changes of the roster. Under any one
// of the three rosters, trainers 0 and 1 may each have a second session.
//
// Left out: replicas, moves of partitions, checkpoints, pservers that die, the loading of the
// initial weights, the relaxed modes and the gradients themselves. Progress is not checked.
//
// A switch named BUG_* removes one rule, and one named FIND_* asserts that some state is never
// reached. check.sh expects SPIN to find a violation with each.

#define STEPS 2
#define ROSTERS 3
#define NONE 255

#define BIT(i) (1 << (i))
#define HAS(set, i) (((set) >> (i)) & 1)
#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define MAX(a, b) ((a) > (b) -> (a) : (b))

// Rosters are numbered in the order of (epoch, author), and each is a set of trainer ids. An added
// trainer has the highest id, so the lead is the lowest.
byte trainers[ROSTERS];
#define LEAD(r) (HAS(trainers[r], 0) -> 0 : (HAS(trainers[r], 1) -> 1 : 2))
bool rivals;  // Two leads have authored rosters 1 and 2, with the same epoch.

// A session is named by its roster, its trainer id and an instance, which is 0 or 1. A second
// instance stands for a restarted process, or for one that attaches again after its view has ended.
byte restart_roster;  // The roster that has second instances.

// A digest names one session for each trainer of a roster. It has the roster's number, and a bit
// each for the instances of trainers 0 and 1. A view goes by the digest of its members.
#define DIGEST(roster, instances) ((roster) * 4 + (instances))
#define DIGESTS (ROSTERS * 4)
#define ROSTER_OF(digest) ((digest) / 4)
#define INSTANCE_OF(digest, id) HAS((digest) % 4, id)

mtype = { GATHERING, OPEN, TRAINING };

typedef PserverState {
  mtype phase = GATHERING;
  byte roster;
  byte held;       // The ids that have a holder.
  byte instances;  // The instance of each holder.
  byte seen[2];    // For each instance, the ids whose Join has arrived under this roster.
  byte view;       // The digest of the view's members, unless the phase is GATHERING.
  byte commits;    // The ids that have committed step `newest + 1`.
  byte oldest;     // It can serve the versions from `oldest` to `newest`.
  byte newest;
  byte applied     // The last step that has changed its weights.
}
PserverState ps[2];

#define HOLDERS(p) DIGEST(ps[p].roster, ps[p].instances)
#define ALL_JOINED(p) (ps[p].held == trainers[ps[p].roster])
// Whether the session that `digest` names for `id` holds that id on pserver p.
#define HOLDS(p, digest, id) (ps[p].roster == ROSTER_OF(digest) && HAS(ps[p].held, id) && \
                              HAS(ps[p].instances, id) == INSTANCE_OF(digest, id))

// What has been sent about the view of one digest. All of it may arrive long after it is stale.
typedef ViewState {
  unsigned reports : 2;    // How many pservers have reported these members.
  unsigned oldest : 2;     // Every report so far allows the versions from `oldest` to `version`.
  unsigned version : 2;
  unsigned opened : 2;     // The pservers that have accepted OpenView.
  byte sent_to[2] = NONE;  // The digest of the sessions to which each pserver has sent the view.
  byte answered[2]         // The last step that each pserver has answered in this view.
}
ViewState views[DIGESTS];
hidden byte d;  // A loop's counter, which is no part of the state.

// No process of the job knows these. They only serve the assertions.
byte complete;     // The last complete step.
bool were_split;   // The two pservers have held the two rivals' rosters at the same time.

inline check_pservers_agree() {
  assert(ps[0].applied <= ps[1].applied + 1 && ps[1].applied <= ps[0].applied + 1);
  assert(MAX(ps[0].oldest, ps[1].oldest) <= MIN(ps[0].newest, ps[1].newest))
}

// Ends the view, if there is one, and closes every stream.
inline dismiss_all(p) {
  ps[p].phase = GATHERING;
  ps[p].view = 0;
  ps[p].commits = 0;
  ps[p].held = 0;
  ps[p].instances = 0
}

// Once both pservers have left a roster, no session of it can hold an id again, so its messages
// can have no effect. Forgetting them only makes the search smaller.
inline forget_old_views() {
  for (d : 0 .. DIGEST(MIN(ps[0].roster, ps[1].roster), 0) - 1) {
    views[d].reports = 0; views[d].oldest = 0; views[d].version = 0; views[d].opened = 0;
    views[d].sent_to[0] = NONE; views[d].sent_to[1] = NONE;
    views[d].answered[0] = 0; views[d].answered[1] = 0
  }
}

// A message brings a newer roster. A Join that brings one is this action followed by `join`.
inline adopt(p, r) {
  d_step {
    r > ps[p].roster ->
    printf("pserver %d adopts roster %d, with the set of ids %d\n", p, r, trainers[r]);
    dismiss_all(p);
    ps[p].roster = r;
    forget_old_views();
    ps[p].seen[0] = 0;
    ps[p].seen[1] = 0;
#ifdef FIND_STEP_AFTER_RIVALS
    were_split = were_split || (rivals && ps[0].roster + ps[1].roster == 3)
#endif
  }
}

// Pserver p reports its members, whose view is `v`. The lead narrows the versions down to those
// that every report allows. A pserver has the same members only once, so it reports them once.
inline report(p, v) {
  printf("pserver %d reports members %d, versions %d to %d\n",
         p, HOLDERS(p), ps[p].oldest, ps[p].newest);
  v.oldest = MAX(v.oldest, ps[p].oldest);
  v.version = (v.reports == 0 -> ps[p].newest : MIN(v.version, ps[p].newest));
  v.reports++;
#ifdef FIND_REPORTS_WITH_NO_COMMON_VERSION
  assert(v.oldest <= v.version)
#endif
}

// A Join arrives with the pserver's own roster. One with an older roster changes nothing here, and
// nor does one from a session that has been replaced or dismissed. The two instances are alike, so
// the first to reach pserver 0 is called 0.
inline join(p, id, instance) {
  d_step {
    HAS(trainers[ps[p].roster], id) && !HAS(ps[p].seen[instance], id) &&
    (instance == 0 || (ps[p].roster == restart_roster && (p == 1 || HAS(ps[0].seen[0], id)))) ->
    printf("pserver %d admits instance %d of trainer %d\n", p, instance, id);
    if
    :: ps[p].phase != GATHERING -> dismiss_all(p)
    :: else
    fi;
    ps[p].seen[instance] = ps[p].seen[instance] | BIT(id);
    ps[p].held = ps[p].held | BIT(id);
    ps[p].instances = (ps[p].instances & ~BIT(id)) | (instance << id);
    if
    :: ALL_JOINED(p) -> report(p, views[HOLDERS(p)])
    :: else
    fi
  }
}

// The actions below belong to the process `View`, whose number is the digest of its members.
#define MEMBERS _pid
#define VIEW views[MEMBERS]

#ifdef BUG_OPEN_IGNORES_MEMBERS
#define MEMBERS_MATCH(p) true
#else
#define MEMBERS_MATCH(p) (HOLDERS(p) == MEMBERS)
#endif
#define FROM_LEAD(p) HOLDS(p, MEMBERS, LEAD(ROSTER_OF(MEMBERS)))

inline open_view(p) {
  d_step {
    FROM_LEAD(p) && ps[p].phase == GATHERING && ALL_JOINED(p) && MEMBERS_MATCH(p) &&
    ps[p].oldest <= VIEW.version && VIEW.version <= ps[p].newest ->
    printf("pserver %d opens view %d at version %d\n", p, MEMBERS, VIEW.version);
    ps[p].phase = OPEN;
    ps[p].view = MEMBERS;
    VIEW.opened = VIEW.opened | BIT(p)
  }
}

#ifdef BUG_ACTIVATE_BEFORE_ALL_OPEN
#define MAY_ACTIVATE(p) HAS(VIEW.opened, p)
#else
#define MAY_ACTIVATE(p) (VIEW.opened == (BIT(0) | BIT(1)))
#endif

// The pserver goes back to the view's version, and sends the view to its holders.
inline activate_view(p) {
  d_step {
    MAY_ACTIVATE(p) && FROM_LEAD(p) && ps[p].phase == OPEN ->
    printf("pserver %d activates view %d\n", p, MEMBERS);
    assert(VIEW.version == complete);
    ps[p].phase = TRAINING;
    ps[p].newest = VIEW.version;
    VIEW.sent_to[p] = HOLDERS(p);
    VIEW.answered[p] = VIEW.version;
    check_pservers_agree()
  }
}

#ifdef BUG_APPLY_AGAIN
#define IS_NEW(p, step) true
#else
#define IS_NEW(p, step) (step > ps[p].applied)
#endif

// The pserver has every commit of a step. It applies the step unless it did so in an earlier view.
inline answer(p, step) {
  if
  :: IS_NEW(p, step) -> assert(step == ps[p].applied + 1); ps[p].applied = step
  :: else -> assert(step == ps[p].applied)
  fi;
  VIEW.answered[p] = step;
  if
  :: VIEW.answered[1 - p] >= step ->
     assert(step == complete + 1);
     complete = step;
#ifdef FIND_STEP_AFTER_RIVALS
     assert(!were_split)
#endif
  :: else
  fi;
  ps[p].commits = 0;
  ps[p].newest = step
}

// Whether both pservers have sent this view to the same session of `id`.
#define HAS_VIEW(id) (VIEW.sent_to[0] != NONE && VIEW.sent_to[1] != NONE && \
                      HAS(trainers[ROSTER_OF(MEMBERS)], id) && \
                      INSTANCE_OF(VIEW.sent_to[0], id) == INSTANCE_OF(VIEW.sent_to[1], id))

#ifdef BUG_STEP_AFTER_ONE_ANSWER
#define HAS_BEGUN(step) \
  (VIEW.version < step && step <= MAX(VIEW.answered[0], VIEW.answered[1]) + 1)
#else
#define HAS_BEGUN(step) \
  (VIEW.version < step && step <= MIN(VIEW.answered[0], VIEW.answered[1]) + 1)
#endif

#ifdef BUG_COMMIT_FROM_REPLACED
#define FROM_HOLDER(p, id) HAS(ps[p].held, id)
#else
#define FROM_HOLDER(p, id) HOLDS(p, VIEW.sent_to[p], id)
#endif

// A commit arrives for the pserver's open step. It does not name its view, so the pserver can
// judge it only by its sender.
#define OPEN_STEP (ps[p].newest + 1)
inline commit(p, id) {
  d_step {
    HAS_VIEW(id) && OPEN_STEP <= STEPS && HAS_BEGUN(OPEN_STEP) &&
    ps[p].phase == TRAINING && FROM_HOLDER(p, id) && !HAS(ps[p].commits, id) ->
    printf("pserver %d takes trainer %d's commit of step %d in view %d\n",
           p, id, OPEN_STEP, MEMBERS);
    assert(ps[p].view == MEMBERS);
    assert(INSTANCE_OF(VIEW.sent_to[p], id) == INSTANCE_OF(ps[p].view, id));
    ps[p].oldest = ps[p].newest;
    ps[p].commits = ps[p].commits | BIT(id);
    if
    :: ps[p].commits == trainers[ps[p].roster] -> answer(p, OPEN_STEP)
    :: else
    fi;
    check_pservers_agree()
  }
}

// Delivers the lead's requests and the trainers' commits for one view. The lead proposes the view
// once both pservers have reported its members, and have a version in common. If they have none,
// one report is stale, and the lead must not conclude that the weights are lost.
active [DIGESTS] proctype View() {
end:
  do
  :: atomic {
       VIEW.reports == 2 && VIEW.oldest <= VIEW.version ->
       if
       :: open_view(0)
       :: open_view(1)
       :: activate_view(0)
       :: activate_view(1)
       :: commit(0, 0) :: commit(0, 1) :: commit(0, 2)
       :: commit(1, 0) :: commit(1, 1) :: commit(1, 2)
       :: else
       fi
     }
  od
}

// Delivers rosters and Joins to one pserver.
proctype Pserver(byte p) {
end:
  do
  :: adopt(p, 1)
  :: adopt(p, 2)
  :: join(p, 0, 0) :: join(p, 1, 0) :: join(p, 2, 0)
  :: join(p, 0, 1) :: join(p, 1, 1)
  od
}

// The lead of roster `from` adds a trainer, drops another, or drops itself.
inline author(r, from) {
  if
  :: !HAS(trainers[from], 2) -> trainers[r] = trainers[from] | BIT(2)
  :: trainers[from] != BIT(0) && HAS(trainers[from], 0) -> trainers[r] = trainers[from] - BIT(0)
  :: trainers[from] != BIT(1) && HAS(trainers[from], 1) -> trainers[r] = trainers[from] - BIT(1)
  :: trainers[from] != BIT(2) && HAS(trainers[from], 2) -> trainers[r] = trainers[from] - BIT(2)
  fi
}

// A roster has no effect until it reaches a pserver, so all of them are chosen at the start.
init {
  atomic {
    trainers[0] = BIT(0) | BIT(1);
    author(1, 0);
    if
    :: author(2, 0); rivals = true
    :: author(2, 1)
    fi;
    select(restart_roster : 0 .. 2);
    run Pserver(0);
    run Pserver(1)
  }
}
